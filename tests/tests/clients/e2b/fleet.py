"""Every URL is that of one host: first while it is drained, and then when it is the only one."""

import sys

from common import create, fetch, out
from e2b import Sandbox

if sys.argv[1] == "relayed":
    sandbox = create("small", metadata={"in": "fleet"}, allow_internet_access=False)
    sandbox.files.write("/tmp/note", "relayed")
    assert fetch(sandbox.download_url("/tmp/note")) == (200, b"relayed")
    listed = [it.sandbox_id for it in Sandbox.list().next_items() if it.metadata == {"in": "fleet"}]
    assert listed == [sandbox.sandbox_id]
    assert Sandbox.connect(sandbox.sandbox_id).is_running()
    sandbox.create_snapshot(name="noted", request_timeout=600)
else:
    sandbox = create("noted", allow_internet_access=False)
assert out(sandbox, "cat /tmp/note", cwd="/tmp") == "relayed"
assert sandbox.kill()
assert not sandbox.is_running()
