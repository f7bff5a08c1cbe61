# Stands in for Git LFS where that is not installed: `sh lfs-filter clean|smudge`.
# It keeps its objects where Git LFS does, and downloads nothing.
set -eu
version='version https://git-lfs.github.com/spec/v1'
input=$(mktemp)
trap 'rm -f "$input"' EXIT
cat >"$input"
size=$(($(wc -c <"$input")))

object_of() {
    rest=${1#??}
    echo "${0%/*}/lfs/objects/${1%"$rest"}/${rest%"${rest#??}"}/$1"
}

oid=
if [ "$size" -lt 1024 ] && head -n 1 "$input" | grep -qxF "$version"; then
    oid=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$input")
fi

if [ "$1" = clean ] && [ -z "$oid" ] && [ "$size" -gt 0 ]; then
    oid=$(sha256sum <"$input")
    oid=${oid%% *}
    object=$(object_of "$oid")
    if [ ! -f "$object" ]; then
        mkdir -p "${object%/*}"
        cp "$input" "$object.$$"
        mv "$object.$$" "$object"
    fi
    printf '%s\noid sha256:%s\nsize %s\n' "$version" "$oid" "$size"
elif [ "$1" = smudge ] && [ -n "$oid" ] && [ -f "$(object_of "$oid")" ]; then
    cat "$(object_of "$oid")"
else
    cat "$input"
fi
