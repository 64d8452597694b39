#!/bin/bash
# Usage: guard.sh SECONDS CGROUP...
#
# Waits for standard input to close or the time to pass. Then ends the processes
# in those cgroups, which are the lab's alone, and removes the cgroups.
read -r -t "$1"
shift
for _ in {1..300}; do
	left=()
	for dir; do
		[[ ! -d $dir ]] || left+=("$dir")
	done
	((${#left[@]})) || exit 0
	find "${left[@]}" -name cgroup.procs -exec cat {} + | sort -u | xargs -r kill -KILL
	find "${left[@]}" -depth -type d -exec rmdir {} + || sleep 0.1
done
exit 1
