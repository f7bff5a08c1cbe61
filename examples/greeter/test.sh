#!/bin/sh
greeting=$(sh greet.sh world)
if [ "$greeting" != "Hello, world!" ]; then
    echo "FAILED: $greeting"
    exit 1
fi
echo "passed, on Linux $(uname -r) as $(id -un)"
