"""E2B's code interpreter, through its SDK."""

import base64
import unittest

import e2b
from common import PATIENCE, fetch
from e2b_code_interpreter import Sandbox


def create(**options):
    return Sandbox.create(timeout=1800, request_timeout=PATIENCE, **options)


def setUpModule():
    global sandbox
    sandbox = create(envs={"OF_SANDBOX": "lasting"})
    unittest.addModuleCleanup(sandbox.kill)


def run(code, **options):
    return sandbox.run_code(code, **{"timeout": PATIENCE, **options})


class Interpreter(unittest.TestCase):
    def test_state_is_kept_through_errors_and_timeouts(self):
        first = run("import sys; x = 6; print('out'); print('err', file=sys.stderr)")
        self.assertEqual((first.logs.stdout, first.logs.stderr), (["out\n"], ["err\n"]))
        self.assertEqual(run("x / 0").error.name, "ZeroDivisionError")
        self.assertRaises(e2b.TimeoutException, run, "while True: pass", timeout=3)
        last = run("x * 7")
        self.assertEqual((last.text, last.execution_count), ("42", first.execution_count + 3))

    def test_charts_and_tables_come_as_pictures_and_as_data(self):
        code = "import matplotlib.pyplot as plt\nplt.plot([1, 2], [3, 4], label='rise')\n"
        [result] = run(code + "plt.title('T'); plt.xlabel('Time (s)'); plt.show()").results
        self.assertTrue(base64.b64decode(result.png).startswith(b"\x89PNG"))
        chart, [line] = result.chart, result.chart.elements
        self.assertEqual((chart.type, chart.title, chart.x_unit), ("line", "T", "s"))
        self.assertEqual((line.label, line.points), ("rise", [(1, 3), (2, 4)]))

        code = "_, (a, b, c) = plt.subplots(3); a.bar(['x', 'y'], [5, 6]); b.pie([1, 3])\n"
        bars, pie, dots = run(code + "c.scatter([1], [2]); plt.show()").results[0].chart.elements
        self.assertEqual([(it.label, it.value) for it in bars.elements], [("x", 5), ("y", 6)])
        self.assertEqual([it.angle for it in pie.elements], [90, 270])
        self.assertEqual((dots.type, dots.elements[0].points), ("scatter", [(1, 2)]))
        table = run("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0]
        self.assertEqual(table.data, {"a": [1, 2]})

    def test_variables_files_and_contexts(self):
        look = "import os; os.getenv('OF_SANDBOX'), os.getenv('ONCE')"
        self.assertEqual(run(look, envs={"ONCE": "1"}).text, "('lasting', '1')")
        self.assertEqual(run(look).text, "('lasting', None)")
        sandbox.files.write("note", "shared")
        self.assertEqual(run("mine = open('note').read(); mine").text, "'shared'")

        other = sandbox.create_code_context(cwd="/tmp", request_timeout=PATIENCE)
        self.assertEqual(run("mine", context=other).error.name, "NameError")
        self.assertEqual(run("import os; os._exit(1)", context=other).error.name, "KernelDied")
        self.assertEqual(run("import os; os.getcwd()", context=other).text, "'/tmp'")
        self.assertEqual(len(sandbox.list_code_contexts()), 2)
        sandbox.remove_code_context(other)
        self.assertRaises(e2b.NotFoundException, run, "1", context=other)
        self.assertRaisesRegex(e2b.SandboxException, "only Python", run, "1", language="r")

    def test_clones_share_no_random_numbers_and_visitors_run_nothing(self):
        code = "import random, numpy; print(random.random(), numpy.random.rand())"
        with create() as other:
            drawn = [it.run_code(code, timeout=PATIENCE).logs.stdout for it in [sandbox, other]]
        self.assertEqual(len(set("".join(drawn[0] + drawn[1]).split())), 4)
        visit = fetch("/execute", "POST", '{"code": "1"}', {"Host": sandbox.get_host(49999)})
        self.assertEqual(visit[0], 403)


unittest.main(verbosity=2)
