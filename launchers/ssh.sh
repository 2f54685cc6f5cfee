#!/usr/bin/env bash
# Train on hosts reached by ssh:
#   ssh.sh --hosts HOST:RANKS,... [--master HOST] [--port PORT] [--python PATH] [--dry-run] [SSH OPTIONS] -- TRAINING FLAGS
# Each host needs this Python's path and this working directory. The first host writes the results.
set -u
script_directory=$(dirname "$(readlink -f "$0")")
source "$script_directory/common.sh" && source "$script_directory/processes.sh" || exit

# Runs on each host. A line on standard input requests a stop, and EOF means that the launcher has exited.
run_host_ranks() {
    children=()
    start_ranks "$@"
    { while read -r; do kill -USR1 $$; done; kill -KILL $$; } <&0 &>/dev/null &
    trap 'kill $!' EXIT
    supervise_children signal_children
}

# The script is sent on ssh's standard input, so no login shell splits the flags and no process list shows the token.
print_host_script() {
    for name in $(list_inherited_variables) ${HF_TOKEN:+HF_TOKEN}; do
        print_command export "$name=${!name}"
    done
    declare -p python train master port dry_run
    declare -f start_child start_ranks signal_children supervise_children run_host_ranks
    echo "cd $(print_command "$PWD") && { run_host_ranks $*; exit; }; exit 2"
}

request_hosts_stop() {
    for pipe in "${pipes[@]}"; do echo >&"$pipe"; done
}

read_options "hosts master port" "$@"
[[ $hosts ]] || exit_with_error "--hosts is required (see --help)"
IFS=, read -r -a entries <<<"$hosts"
names=("${entries[@]%:*}") counts=() world_size=0
for entry in "${entries[@]}"; do
    [[ $entry == *:* ]] && counts+=("${entry#*:}") || counts+=(1)
    world_size=$((world_size + counts[-1]))
done
master=${master:-${names[0]#*@}} port=${port:-$((20000 + RANDOM % 12000))}

children=() pipes=() first_rank=0
for host in "${!names[@]}"; do
    exec {pipe}<> <(:) # an anonymous pipe, which closes when this shell dies
    pipes+=("$pipe")
    child_input=/dev/fd/$pipe start_child ssh "${tool_options[@]}" -T -o BatchMode=yes "${names[host]}" exec bash
    if [[ $dry_run ]]; then
        start_ranks $first_rank "${counts[host]}" $world_size | sed 's/^/    /'
    else
        print_host_script $first_rank "${counts[host]}" $world_size >&"$pipe"
    fi
    first_rank=$((first_rank + counts[host]))
done
supervise_children request_hosts_stop
