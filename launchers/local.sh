#!/usr/bin/env bash
# Train on this host: local.sh [--ranks N] [--python PATH] [--dry-run] [--] TRAINING FLAGS
# There is one rank for each GPU, unless --ranks is set.
# To be one of several hosts with equally many ranks, add: --nodes N --node 0..N-1 --master HOST [--port PORT]
set -u
script_directory=$(dirname "$(readlink -f "$0")")
source "$script_directory/common.sh" && source "$script_directory/processes.sh" || exit

read_options "ranks nodes node master port" "$@"
((${#tool_options[@]} == 0)) || exit_with_error "unknown option ${tool_options[0]} (see --help)"
[[ $node =~ ^(0|[1-9][0-9]*)$ && $node -lt $nodes ]] ||
    exit_with_error "--node: expected 0 to $((nodes - 1)), not '$node'"
if ((nodes > 1)); then
    [[ $master ]] || exit_with_error "--nodes needs --master, the name or address of node 0"
    port=${port:-29500}
else
    master=127.0.0.1
    port=${port:-$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')} || exit
fi
ranks=${ranks:-$(get_default_rank_count)} || exit

children=()
start_ranks $((node * ranks)) "$ranks" $((nodes * ranks))
supervise_children signal_children
