# shellcheck shell=bash disable=SC2034
# Common to all launchers: option parsing, and the variables that other hosts inherit.

python=$(command -v python || command -v python3)
dry_run='' ranks='' hosts='' nodes=1 node=0 master='' port=''

exit_with_error() {
    echo "error: $*" >&2
    exit 2
}

# read_options "NAMES" ARGUMENT...
# Each --NAME VALUE sets the variable NAME. Other arguments before `--` go to tool_options, and those after it to flags.
# Without a `--`, the other arguments are the flags.
read_options() {
    local option_names=" python $1 " name
    shift
    tool_options=()
    while (($#)) && [[ $1 != -- ]]; do
        name=${1%%=*} name=${name#--}
        if [[ $1 == -h || $1 == --help ]]; then
            sed -n '2,/^[^#]/s/^# \?//p' "$0"
            exit
        elif [[ $1 == --dry-run ]]; then
            dry_run=1
        elif [[ $1 != --* || $option_names != *" $name "* ]]; then
            tool_options+=("$1")
        elif [[ $1 == *=* ]]; then
            printf -v "$name" %s "${1#*=}"
        else
            [[ ${2:---} != --* ]] || exit_with_error "$1 needs a value"
            printf -v "$name" %s "$2"
            shift
        fi
        shift
    done
    if (($#)); then flags=("${@:2}"); else flags=("${tool_options[@]}") tool_options=(); fi
    train=("$python" -m dist_glue.train "${flags[@]}")
    for name in ranks nodes port; do
        [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] ||
            exit_with_error "--$name: expected an integer of at least 1, not '${!name}'"
    done
    local host='[[:alnum:]_][^,:[:space:]]*(:[1-9][0-9]*)?'
    [[ -z $hosts || $hosts =~ ^$host(,$host)*$ ]] ||
        exit_with_error "--hosts: expected HOST:RANKS,HOST:RANKS,..., not '$hosts'"
}

# Prints names only. None of these is a secret, so a scheduler may store them.
list_inherited_variables() {
    compgen -e | grep -E -x -e 'HF_(HOME|ENDPOINT|HUB_CACHE|HUB_OFFLINE)|XDG_CACHE_HOME|DIST_GLUE_DATA' \
        -e 'WANDB_(PROJECT|ENTITY|MODE|DIR|BASE_URL)|MLFLOW_(TRACKING_URI|EXPERIMENT_NAME)' \
        -e 'PYTHONPATH|LD_LIBRARY_PATH|OMP_NUM_THREADS|MASTER_(ADDR|PORT)|(NCCL|GLOO|TORCH|PYTORCH)_.*'
}

get_default_rank_count() {
    "$python" -c 'import torch; print(max(1, torch.cuda.device_count()))'
}

print_command() {
    printf '%q ' "$@"
    echo
}
