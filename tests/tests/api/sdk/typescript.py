"""The TypeScript example and a deploy are checked against the generated types, and run."""

import os
import unittest

from support import CHECKOUT, HOME, Case, listen_with_tls, sh


class Example(Case):
    def test_it_prints_a_patch_that_applies(self):
        project = self.directory(f"""
            cp {CHECKOUT}/sdk/typescript/*.json {CHECKOUT}/sdk/typescript/*.ts .
            cp {CHECKOUT}/tests/tests/api/sdk/services.ts .
            sed -i 's/"example.ts"/&, "services.ts"/' tsconfig.json
            ln -s "$NODE_PATH" node_modules; node_modules/.bin/tsc""")
        repository = self.repository(f"git archive --output {project}/a.tar.gz HEAD")
        admin = sh("hotcell key create --tenant default --trust internal --scope admin").strip()
        os.environ |= listen_with_tls()
        run = 'NODE_EXTRA_CA_CERTS="$HOTCELL_CA" node build/example.js a.tar.gz'
        patch = sh(f"{run} 'echo new >> a' container internal", project)
        sh("git apply", repository, patch.encode())
        self.assertEqual((repository / "a").read_text(), "old\nnew\n")
        self.assertEqual(sh(f"{run} 'exit 3' container internal || echo $?", project), "3\n")
        refused = sh(f"HOTCELL_KEY=wrong {run} true 2>&1 || true", project)
        self.assertIn("(unauthenticated)", refused)

        os.environ["HOTCELL_KEY"] = admin
        sh('NODE_EXTRA_CA_CERTS="$HOTCELL_CA" node build/services.js > headers', project)
        visit = f"curl --silent --unix-socket {HOME}/run/api.sock --header @headers http://site/"
        self.assertEqual(sh(visit, project), "one\n")


unittest.main()
