# shellcheck shell=bash
# Fetches one revision. It leaves its files in tree, a clean .git in git, and its id in commit.
url=$1 depth=$2 revision=$3
export USERNAME=$4
advice="check the URL and the token, and name a branch, a tag or a full commit id"
remote() {
    # TOKEN is the placeholder that the proxy replaces.
    # shellcheck disable=SC2016
    local helper='!f() { printf "username=%s\npassword=%s\n" "$USERNAME" "$TOKEN"; }; f'
    git -c "credential.helper=${TOKEN:+$helper}" "$@" || fail "cannot fetch the repository; $advice" >&2
}

# Anything else could be read as an option or as a refspec.
[[ $revision != [-+]* ]] || fail "that revision cannot be fetched; $advice"
git check-ref-format --allow-onelevel "$revision" || fail "that revision cannot be fetched; $advice"
remote ls-remote --symref -- "$url" HEAD "$revision" >/tmp/references
format=sha1
! grep -qE '^[0-9a-f]{64}' /tmp/references || format=sha256
git init --quiet --template= --object-format=$format tree
cd tree || exit
remote fetch --quiet --no-write-fetch-head --depth="$depth" -- "$url" "+$revision:refs/fetched"
commit=$(git rev-parse --verify 'refs/fetched^{commit}')
git update-ref -d refs/fetched

branch=$(awk -v wanted="$revision" '
    $1 == "ref:" && $3 == wanted { print $2; exit }
    $2 == wanted || $2 == "refs/heads/" wanted { print $2; exit }' /tmp/references)
if [[ $branch == refs/heads/* ]]; then
    git update-ref "$branch" "$commit"
    git symbolic-ref HEAD "$branch"
else
    git update-ref --no-deref HEAD "$commit"
fi
git read-tree --reset -u HEAD
# An index without the times of this guest's files is the same at each fetch.
rm .git/index
git read-tree HEAD
mv .git ../git
printf %s "$commit" >../commit
