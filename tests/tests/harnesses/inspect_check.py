"""Inspect AI's checks of a sandbox, through its provider for E2B."""

import asyncio

from common import create
from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

# The provider's own tests expect these to fail on E2B too. Each has words of its failure.
EXPECTED = {
    # It reads and writes as root.
    "test_read_file_not_allowed": "PermissionError",
    "test_write_text_file_without_permissions": "PermissionError",
    "test_write_binary_file_without_permissions": "PermissionError",
    # It does not translate the shell's status, E2B's status for a signal, or the SDK's exception.
    "test_exec_permission_error": "PermissionError",
    "test_exec_timeout_not_raised_on_fast_signal_death": "got -1",
    "test_exec_as_nonexistent_user": "AuthenticationException",
    # Its own methods lack the argument, so these never reach the daemon.
    "test_read_file_as_user": "unexpected keyword argument 'user'",
    "test_write_file_as_user": "unexpected keyword argument 'user'",
}


async def main():
    # The provider would not wait for the template's first snapshot.
    create().kill()
    await Provider.task_init("check", None)
    environments = await Provider.sample_init("check", None, {})
    # The checks give `adduser` ten seconds, which its first run in an emulated host exceeds.
    warm_up = "adduser --disabled-password --comment '' first && userdel --remove first"
    assert (await environments["default"].exec(["sh", "-c", warm_up])).success
    checks = {name: it for name, it in vars(self_check).items() if name.startswith("test_")}
    failures = {}
    for name, check in checks.items():
        try:
            await check(environments["default"])
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[:300]
    await Provider.sample_cleanup("check", None, environments, False)
    print(f"{len(checks) - len(failures)} of {len(checks)} checks pass")
    wrong = {name: why for name, why in failures.items() if EXPECTED.get(name, "\0") not in why}
    assert len(checks) > 40 and not wrong and failures.keys() == EXPECTED.keys(), wrong or failures


asyncio.run(main())
