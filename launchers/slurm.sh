#!/usr/bin/env bash
# Submit to Slurm: slurm.sh [--python PATH] [--dry-run] [SBATCH OPTIONS] -- TRAINING FLAGS
# Request one task for each GPU. With --array, the tasks divide the grid among themselves.
set -u
script_directory=$(dirname "$(readlink -f "$0")")
source "$script_directory/common.sh" || exit

read_options "" "$@"
[[ " $* " == *" -- "* ]] || exit_with_error "put -- between sbatch's options and the training flags"
# Slurm keeps a job's environment on disk, so the job gets these variables instead of sbatch's default, ALL.
exported=PATH
for name in $(list_inherited_variables); do exported+=,$name; done

submit=(sbatch --export="$exported" "${tool_options[@]}" "$script_directory/job.sbatch" "${train[@]}")
[[ -z $dry_run ]] || { print_command "${submit[@]}"; exit; }
exec "${submit[@]}"
