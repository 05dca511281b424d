#!/bin/bash
# Serves SSH on a node, as Kubernetes' disruptive tests expect. Usage: sshd.sh STATE NODE_NUMBER
set -euo pipefail
state=$1 here=$(cd "$(dirname "$0")" && pwd) home=/run/ssh-home
[ "$(hostname)" = "node$2" ] || { echo "sshd.sh runs only on a node of the lab" >&2; exit 1; }
install -d -m 700 $home $home/.ssh
echo "export NODE_DIR=$state/node$2 PATH=$here/node-bin:/usr/sbin:/usr/bin:/sbin:/bin
exec bash -c \"\$SSH_ORIGINAL_COMMAND\"" >$home/command
echo "command=\"sh $home/command\" $(cat "$state/ssh/key.pub")" >$home/.ssh/authorized_keys
# The node shares /etc and root's home with the machine outside, which must not get the key.
sed "s|^root:.*|root:x:0:0::$home:/bin/sh|" /etc/passwd >/run/passwd
mount --bind /run/passwd /etc/passwd
exec dropbear -F -E -s -j -k -P /run/dropbear.pid -r "$state/ssh/key" -r "$state/ssh/host-key" -p "10.77.0.1$2:22"
