#!/bin/sh
# A rank that is hard to kill: it ignores SIGTERM, and has a grandchild that has daemonised.
trap '' TERM
(setsid sleep 120 >/dev/null 2>&1 &)
sleep 120 &
echo up
while [ ! -e "fail-$HVDLAUNCH_RANK" ]; do sleep 0.1; done
exit 42
