# shellcheck shell=bash
# Writes .hotcell-bundle. The workspace is the result, .git is upstream's, and .git/guest has the
# guest's references and objects, which are hostile. .git/changed lists the files of the diff, and
# .git/withheld those that it leaves out. Of the first, .hotcell-left-out gets those that git ignores.
branch=refs/heads/$1 message=$2
export GIT_AUTHOR_DATE=$3 GIT_COMMITTER_DATE=$3
readonly MAX_PACK_BYTES=$((2 << 30)) MAX_OBJECTS=1000000 MAX_INFLATED_BYTES=$((16 << 30))
instead='--squash gives the changes as one commit, and "hotcell apply" gives them as files'
guest=$PWD/.git/guest

git check-ref-format "$branch" || fail "that is no name for a branch; choose another"
upstream=$(git rev-parse --verify 'HEAD^{commit}')
rm -rf "$guest/objects/info"
mkdir -p "$guest/objects" "$guest/refs"
export GIT_OBJECT_DIRECTORY=$guest/objects GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects
[ -e "$guest/HEAD" ] || fail "the guest has removed or replaced its .git; $instead"
if [ -e "$guest/rebase-merge" ] || [ -e "$guest/rebase-apply" ]; then
    fail "a rebase is under way in the guest; finish or abort it there, or: $instead"
fi
commit_of() {
    git --git-dir="$guest" rev-parse --quiet --verify "$1^{commit}" ||
        fail "the guest's $1 names no sound commit; $instead" >&2
}
head=$(commit_of HEAD)
parents=(-p "$head")
[ ! -e "$guest/MERGE_HEAD" ] || parents+=(-p "$(commit_of MERGE_HEAD)")

git read-tree --reset "$head" || fail "the guest's commit is damaged; $instead"
git add --all
sorted() { sort -zu "$@"; }
staged() { git diff-index --cached --name-only -z "$@" "$head" | sorted; }
committed() { git diff-tree -r --name-only -z "$@" "$upstream" "$head" | sorted; }
{
    # What the guest has not touched is the user's own uncommitted work.
    comm -z -23 <(staged) <(committed | sorted - .git/changed)
    # A diff says nothing of a withheld file, nor of an ignored one that the guest has committed.
    comm -z -12 <(staged) <(sorted .git/withheld)
    comm -z -12 <(staged --diff-filter=D) <(committed --diff-filter=A) |
        { git check-ignore --no-index -z --stdin || true; }
} >/tmp/unstage
[ ! -s /tmp/unstage ] || git --literal-pathspecs reset --quiet "$head" \
    --pathspec-from-file=/tmp/unstage --pathspec-file-nul
comm -z -23 <(sorted .git/changed) <(git ls-files -z -v | sed -zn 's/^H //p' | sorted) |
    while IFS= read -r -d '' path; do [ ! -f "$path" ] || printf '%s\0' "$path"; done >/tmp/left-out
tree=$(git write-tree) || fail "the guest's commit is damaged; $instead"
tip=$head
if [ "$tree" != "$(git rev-parse "$head^{tree}")" ] || [ -e "$guest/MERGE_HEAD" ]; then
    tip=$(git commit-tree "${parents[@]}" -m "$message" "$tree")
fi

git rev-list --objects --no-object-names "$tip" "^$upstream" |
    git cat-file --batch-check >/tmp/objects || fail "the guest's commits are damaged; $instead"
[ -s /tmp/objects ] || fail "there is no new commit and no change, so there is nothing to bundle"
awk -v count=$MAX_OBJECTS -v bytes=$MAX_INFLATED_BYTES \
    '{ sum += $3 } END { exit NR > count || sum > bytes }' /tmp/objects ||
    fail "the commits pass the limit of $MAX_OBJECTS objects or 16 GiB; $instead"
if git config filter.lfs.clean >/dev/null; then
    awk '$2 == "blob" && $3 < 1024 { print $1 }' /tmp/objects | git cat-file --batch >/tmp/small
    if grep -qa '^version https://git-lfs' /tmp/small; then
        fail 'a bundle cannot carry files of Git LFS; "hotcell apply" gives them as files'
    fi
fi

rm -rf .git/refs/* .git/packed-refs .hotcell-bundle .hotcell-left-out
cp /tmp/left-out .hotcell-left-out
git update-ref "$branch" "$tip"
git bundle create --quiet .hotcell-bundle "$branch" "^$upstream" ||
    fail "the guest's commits are damaged; $instead"

# The check sees only upstream's objects, as the user's repository will.
unset GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES
header=$(sed '/^$/q' .hotcell-bundle | wc -c)
tail -c "+$((header + 1))" .hotcell-bundle |
    git index-pack --strict --stdin --fix-thin --max-input-size=$MAX_PACK_BYTES >/dev/null ||
    fail "the guest's commits are refused; $instead"
git cat-file -e "$tip^{commit}" || fail "the guest's commits are damaged; $instead"
