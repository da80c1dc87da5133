#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback. It needs unshare and iproute2.
set -euo pipefail

flags=(--net)
[ "$(id -u)" = 0 ] || flags+=(--map-root-user)
exec unshare "${flags[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
