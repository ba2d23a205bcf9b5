#!/bin/sh
# The roles in compose.yaml. They share the volume /keys, whose keys are made at the first start.
#   hvdlaunch-node keys | serve | run COMMAND...
set -eu
role=$1
shift
case $role in
keys)
    for name in host user; do
        [ -f "/keys/$name" ] || ssh-keygen -q -t ed25519 -N '' -f "/keys/$name"
    done
    ;;
serve)
    exec /usr/sbin/sshd -D -e -f /dev/null -p 2222 -h /keys/host -o PidFile=none \
        -o AuthorizedKeysFile=/keys/user.pub -o PasswordAuthentication=no \
        -o KbdInteractiveAuthentication=no
    ;;
run)
    mkdir -p ~/.ssh
    printf 'Port 2222\nIdentityFile /keys/user\nHostKeyAlias node\n' >~/.ssh/config
    echo "node $(cat /keys/host.pub)" >~/.ssh/known_hosts
    exec "$@"
    ;;
esac
