from shrinker.core.files import next_free_path


def test_the_next_free_path_is_numbered_before_its_suffix(tmp_path):
    names = []
    for _ in range(3):
        path = next_free_path(tmp_path / "model.onnx")
        path.touch()
        names.append(path.name)
    assert names == ["model.onnx", "model-2.onnx", "model-3.onnx"]


def test_a_caller_may_choose_the_pattern_and_what_counts_as_free(tmp_path):
    taken = {"{notes}.txt", "{notes}.txt.old1"}
    path = next_free_path(tmp_path / "{notes}.txt", lambda path: path.name not in taken, "{name}.old{number}", 1)
    assert path.name == "{notes}.txt.old2"
