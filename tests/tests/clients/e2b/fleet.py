"""Every URL is that of a drained host, so the sandbox runs on another."""

from common import create, fetch, out
from e2b import Sandbox

sandbox = create("small", metadata={"in": "fleet"}, allow_internet_access=False)
sandbox.files.write("/tmp/note", "relayed")
assert out(sandbox, "cat /tmp/note", cwd="/tmp") == "relayed"
assert fetch(sandbox.download_url("/tmp/note")) == (200, b"relayed")
listed = [it.sandbox_id for it in Sandbox.list().next_items() if it.metadata == {"in": "fleet"}]
assert listed == [sandbox.sandbox_id]
assert Sandbox.connect(sandbox.sandbox_id).is_running()
assert sandbox.kill()
assert not sandbox.is_running()
