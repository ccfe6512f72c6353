#!/bin/sh
# supervise.sh MARKER COMMAND...: runs a RayJob's command, and exits with its status.
#
# KubeRay retries a job whatever its status. So a collapse, status 3, leaves MARKER, and a retry then ends at once.
marker=$1
shift
if [ -e "$marker" ]; then
    echo "the collapse guard stopped this run: change the recipe, and delete $marker" >&2
    exit 3
fi

# The head's preStop hook finds the run by this file, and waits until the file is gone.
pid_file=${TMPDIR:-/tmp}/nibble.pid
"$@" &
echo $! > "$pid_file"
trap '' TERM # `ray job stop` signals the run too, which needs time to save.
wait $!
status=$?
rm -f "$pid_file"
if [ "$status" = 3 ]; then
    touch "$marker"
fi
exit "$status"
