#!/bin/sh
# Runs Nomad's command line, which is $REAL_NOMAD, and adds a line to the file $CALLS. After call number $LAST_CALL it
# kills its process group, as if the operator's machine had lost power.
status=0
"$REAL_NOMAD" "$@" || status=$?
echo "$1 $2 $3 $4" >>"$CALLS"
[ "$(wc -l <"$CALLS")" -lt "$LAST_CALL" ] || kill -KILL 0
exit $status
