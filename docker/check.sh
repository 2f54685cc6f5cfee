#!/usr/bin/env bash
# Builds the image, and trains the sample job in it on two ZeRO-3 CPU ranks. Uses Docker if its engine runs, else buildah.
# BASE_IMAGE replaces the Dockerfile's base, and BUILD_FLAGS go to the build command.
# MODEL is a hub name, or a directory to mount; by default google-t5/t5-small.
set -euo pipefail
cd "$(dirname "$0")/.."

image=localhost/dist-glue-check
model=${MODEL:-google-t5/t5-small}
read -ra build_flags <<<"${BUILD_FLAGS:-}"
build_flags+=(--file docker/Dockerfile --tag "$image" ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} .)
run_flags=(--env CUDA_VISIBLE_DEVICES=)
if [[ -d $model ]]; then
    run_flags+=(--volume "$(realpath "$model"):/model:ro")
    model=/model
fi
# shellcheck disable=SC2016  # the container's shell expands these
job=(-ec '/opt/dist-glue/launchers/local.sh --ranks 2 -- --model "$0" --tasks sample --method sherl,lora \
    --zero 3 --batch-size 20 --epochs 1
    test "$(grep -c ,finished, runs/runs.csv)" = 2
    echo "image-check passed: $(python --version), user $(id -un)"' "$model")

if docker info >/dev/null 2>&1; then
    docker build "${build_flags[@]}"
    docker run --rm --init "${run_flags[@]}" --entrypoint bash "$image" "${job[@]}"
elif command -v buildah >/dev/null; then
    # These two need no privileges beyond chroot, so they also work inside a container.
    export STORAGE_DRIVER=${STORAGE_DRIVER:-vfs} BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot}
    buildah build "${build_flags[@]}"
    container=$(buildah from --pull-never "$image")
    trap 'buildah rm "$container" >/dev/null' EXIT
    buildah run "${run_flags[@]}" "$container" -- bash "${job[@]}"
else
    echo "error: image-check needs a running Docker engine, or buildah" >&2
    exit 2
fi
