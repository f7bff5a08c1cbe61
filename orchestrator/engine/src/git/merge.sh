# shellcheck shell=bash
# Merges upstream's commit into the guest's. The workspace holds three .git directories: guest,
# upstream, and previous, which is upstream's of the last time without its objects.
export GIT_DIR=$PWD/guest
[ -e guest/HEAD ] || fail "the sandbox has removed or replaced its .git; make a new sandbox"
for state in MERGE_HEAD rebase-apply rebase-merge; do
    [ ! -e "guest/$state" ] || fail "a merge or a rebase is under way in the sandbox; finish it first"
done
previous=$(GIT_OBJECT_DIRECTORY=guest/objects git --git-dir=previous rev-parse --verify HEAD)
head=$(git rev-parse --verify 'HEAD^{commit}') ||
    fail "the sandbox's commit is damaged, or withheld as it holds a secret; undo it, and sync again"
git -c fetch.unpackLimit=1 fetch --quiet --update-shallow --no-write-fetch-head \
    "$PWD/upstream" +HEAD:refs/remotes/upstream/HEAD
new=$(git rev-parse --verify refs/remotes/upstream/HEAD)

# Upstream's index has the marks of a sparse checkout, which the new index keeps.
take_index_of() {
    [ ! -e upstream/index ] || cp upstream/index guest/index
    git read-tree --reset "$1"
}

if [ "$head" = "$previous" ] || git merge-base --is-ancestor "$head" "$new"; then
    [ "$head" != "$new" ] || exit 0
    git update-ref HEAD "$new"
    take_index_of "$new"
elif ! git merge-base --is-ancestor "$new" "$head"; then
    git merge-base "$head" "$new" >/dev/null ||
        fail "the newer history does not reach the sandbox's commits; sync with a larger --depth"
    status=0
    git merge-tree --write-tree --no-messages "$head" "$new" >/tmp/merge || status=$?
    [ $status -le 1 ] || fail "the commits cannot be merged"
    tree=$(head -n 1 /tmp/merge) message="Merge upstream commit ${new:0:12}"
    take_index_of "$tree"
    if [ $status = 0 ]; then
        git update-ref HEAD "$(git commit-tree -p "$head" -p "$new" -m "$message" "$tree")"
    else
        # Each conflicting path leaves the index, and comes back with its three stages.
        sed -E '1d; s/^[0-7]+ ([0-9a-f]+) [0-3]/0 \1 0/' /tmp/merge | git update-index --index-info
        sed 1d /tmp/merge | git update-index --index-info
        echo "$new" >guest/MERGE_HEAD
        echo "$message" >guest/MERGE_MSG
    fi
fi
