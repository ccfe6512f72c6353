#!/bin/sh
# claim_volume.sh FOLDER: run as root, it lets the image's user write to FOLDER, or fails and says how to.
#
# Kubernetes applies no fsGroup to most NFS volumes, so a new one belongs to root.
user=10001
is_writable() {
    setpriv --reuid=$user --regid=$user --clear-groups test -w "$1"
}
is_writable "$1" && exit 0
chown $user:$user "$1" && is_writable "$1" && exit 0
echo "user $user cannot write to $1, which is read-only or exported with root_squash:" \
    "on the file server, export it for writing and run chown $user:$user on its folder" >&2
exit 1
