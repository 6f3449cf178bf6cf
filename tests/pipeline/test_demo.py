"""`memcap demo` to its end, and the commands that it then prints."""

import re
import shlex

from memcap_ray import Captioner


def test_it_teaches_the_new_shape_and_prints_commands_that_fit_what_it_wrote(ray_cluster, cli, tmp_path):
    done = cli("demo", "--out", tmp_path)
    assert done.code == 0, done.err
    with_memory, alone = map(int, re.search(r"right for (\d+)% of new ones; alone, for (\d+)%", done.out).groups())
    assert with_memory >= 80 and alone == 0
    serve, curl = map(shlex.split, done.out.splitlines()[-2:])
    assert serve[:3] == ["memcap", "serve", "--memory"]
    assert "star" in Captioner.load(memory=serve[3]).caption(curl[2].removeprefix("image=@"))
    assert (tmp_path / "report.html").exists()
