# shellcheck shell=bash
# Merges upstream's commit into the guest's. The workspace holds three .git directories: guest,
# upstream, and previous, which is upstream's of the last time without its objects.
# It leaves the files that upstream's commits change in upstream-before and upstream-after, those that
# the merge changes in merge-before and merge-after, and the paths that conflict in conflicts.
export GIT_DIR=$PWD/guest
[ -e guest/HEAD ] || fail "the sandbox has removed or replaced its .git; make a new sandbox"
for state in MERGE_HEAD rebase-apply rebase-merge; do
    [ ! -e "guest/$state" ] || fail "a merge or a rebase is under way in the sandbox; finish it first"
done
previous=$(GIT_OBJECT_DIRECTORY=guest/objects git --git-dir=previous rev-parse --verify HEAD)
head=$(git rev-parse --verify 'HEAD^{commit}') ||
    fail "the sandbox's commit is damaged, or withheld as it holds a secret; undo it there, run" \
        "'git reflog expire --expire=now --all; git gc --prune=now', and sync again"
git -c fetch.unpackLimit=1 fetch --quiet --update-shallow --no-write-fetch-head \
    "$PWD/upstream" +HEAD:refs/remotes/upstream/HEAD
new=$(git rev-parse --verify refs/remotes/upstream/HEAD)

# Upstream's index has the marks of a sparse checkout, which the new index keeps.
take_index_of() {
    [ ! -e upstream/index ] || cp upstream/index guest/index
    git read-tree --reset "$1"
}

# Writes the files of one tree that another lacks or has changed, as git would check them out.
write_changed() { # DIRECTORY TREE OTHER_TREE
    local -x GIT_INDEX_FILE=/tmp/$1.index GIT_WORK_TREE=$PWD/$1
    mkdir "$1"
    git read-tree "$2"
    git diff-tree -r -z --name-only --ignore-submodules --diff-filter=d "$3" "$2" |
        git -C "$1" -c filter.lfs.smudge= -c filter.lfs.process= -c filter.lfs.required=false \
            checkout-index -z --stdin
}

tree=$head
: >conflicts
if [ "$head" = "$previous" ] || git merge-base --is-ancestor "$head" "$new"; then
    if [ "$head" != "$new" ]; then
        tree=$new
        git update-ref HEAD "$new"
        take_index_of "$new"
    fi
elif ! git merge-base --is-ancestor "$previous" "$new"; then
    # A merge would bring back the commits that upstream has dropped.
    fail "the newer history lacks ${previous:0:12}, which the sandbox's commits build on. If it is" \
        "only too short, sync with --with-git --depth full. If it was rewritten, get those commits" \
        'with "hotcell apply --branch", and rebase them'
elif ! git merge-base --is-ancestor "$new" "$head"; then
    status=0
    git merge-tree --write-tree --no-messages -z "$head" "$new" >/tmp/merge || status=$?
    [ $status -le 1 ] || fail "the commits cannot be merged"
    tree=$(head -zn 1 /tmp/merge | tr -d '\0') message="Merge upstream commit ${new:0:12}"
    take_index_of "$tree"
    if [ $status = 0 ]; then
        git update-ref HEAD "$(git commit-tree -p "$head" -p "$new" -m "$message" "$tree")"
    else
        # Each conflicting path leaves the index, and comes back with its three stages.
        sed -zE '1d; s/^[0-7]+ ([0-9a-f]+) [0-3]/0 \1 0/' /tmp/merge | git update-index -z --index-info
        sed -z 1d /tmp/merge | git update-index -z --index-info
        sed -z 1d /tmp/merge | cut -zf 2- | uniq -z >conflicts
        echo "$new" >guest/MERGE_HEAD
        echo "$message" >guest/MERGE_MSG
    fi
fi

write_changed upstream-before "$previous" "$new"
write_changed upstream-after "$new" "$previous"
write_changed merge-before "$head" "$tree"
write_changed merge-after "$tree" "$head"
