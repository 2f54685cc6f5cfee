# shellcheck shell=bash disable=SC2154
# Starts and supervises a job's processes. ssh.sh also runs these functions on each host.

# The child gets a new session, so that Ctrl-C can't make mpirun or ssh quit before the ranks have saved,
# and it gets SIGUSR1 from the kernel when this shell dies (prctl's option 1, PR_SET_PDEATHSIG).
start_child() {
    [[ -z $dry_run ]] || { print_command "$@"; return; }
    "$python" -I -S -c 'import ctypes, os, signal, sys
os.setsid()
ctypes.CDLL(None).prctl(1, int(signal.SIGUSR1))
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])' $$ "$@" <"${child_input:-/dev/null}" &
    children+=($!)
}

# start_ranks FIRST COUNT WORLD_SIZE
start_ranks() {
    local index
    for ((index = 0; index < $2; index++)); do
        start_child env RANK=$(($1 + index)) LOCAL_RANK=$index LOCAL_WORLD_SIZE="$2" WORLD_SIZE="$3" \
            MASTER_ADDR="$master" MASTER_PORT="$port" "${train[@]}"
    done
}

# SIGUSR1 is the one signal that mpirun forwards without a subsequent SIGKILL.
signal_children() {
    kill -USR1 "${children[@]}"
}

# supervise_children STOP_COMMAND
# Returns the first nonzero exit status. After a stop, that is 128 plus the signal that this shell received.
supervise_children() {
    local status=0 received_signal='' forwarded_signal='' deadline index code stop_status=$((128 + $(kill -l USR1)))
    for code in HUP INT TERM USR1; do
        # shellcheck disable=SC2064
        trap "received_signal=$(kill -l $code)" $code
    done
    while ((${#children[@]})); do
        sleep 0.1
        [[ $received_signal == "$forwarded_signal" ]] || { forwarded_signal=$received_signal && "$1"; }
        for index in "${!children[@]}"; do
            kill -0 "${children[index]}" && continue
            wait "${children[index]}"
            code=$?
            unset 'children[index]'
            # A failed rank has printed its error. If one was killed, the others need time to report its rank.
            ((status)) || status=$code deadline=$((SECONDS + (code > 128 ? 15 : 0)))
        done
        ((status && SECONDS >= deadline)) && kill -KILL "${children[@]}"
    done 2>/dev/null
    ((status != 137)) || echo "error: a process was killed, perhaps for lack of memory. The same command resumes" >&2
    return $((status == stop_status && received_signal ? 128 + received_signal : status))
}
