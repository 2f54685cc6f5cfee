#!/usr/bin/env bash
# Train through Open MPI: mpi.sh [HOSTS] [--python PATH] [--dry-run] [MPIRUN OPTIONS] -- TRAINING FLAGS
# HOSTS is --hosts HOST:RANKS,HOST:RANKS,... or --ranks N on this host, or is left to mpirun's options.
# With none of these, there is one rank for each GPU of this host.
set -u
script_directory=$(dirname "$(readlink -f "$0")")
source "$script_directory/common.sh" && source "$script_directory/processes.sh" || exit

read_options "hosts ranks" "$@"
[[ -z $hosts || -z $ranks ]] || exit_with_error "use --hosts or --ranks, not both"
[[ $dry_run ]] || command -v mpirun >/dev/null || exit_with_error "mpirun is not on PATH"
[[ $hosts$ranks ]] || ((${#tool_options[@]})) || ranks=$(get_default_rank_count) || exit

options=(--bind-to none) # otherwise a rank's threads may share one core
if [[ $hosts ]]; then
    options+=(--host "$hosts")
elif [[ $ranks ]]; then
    options+=(--host "localhost:$ranks" --mca btl ^tcp) # it would make each rank listen on every interface
fi
for name in $(list_inherited_variables) ${HF_TOKEN:+HF_TOKEN}; do
    options+=(-x "$name")
done

children=()
start_child mpirun "${options[@]}" "${tool_options[@]}" "${train[@]}"
supervise_children signal_children
