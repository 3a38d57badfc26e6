"""A base leaves no trace where a library writes its file from compiled code."""

import pytest

WRITES = {
    "h5py": "with h5py.File(path, 'w') as file: file['x'] = size",
    "netCDF4": "with netCDF4.Dataset(path, mode='w') as file: file.size = size",
    "polars": "polars.DataFrame({'x': [size]}).write_csv(path)",
    "pyarrow.parquet": "pyarrow.parquet.write_table(pyarrow.table({'x': [size]}), path)",
    "safetensors.numpy": "safetensors.numpy.save_file({'x': np.array(size)}, path)",
    "torch": "torch.save(size, path)",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "library", [x if x == "h5py" else pytest.param(x, marks=pytest.mark.thorough) for x in WRITES]
)
def test_a_result_outside_the_project_ends_as_the_users_run_left_it(
    project, tmp_path_factory, library
):
    pytest.importorskip(library)
    folder = tmp_path_factory.mktemp("results")
    project.file("model.py", "def half(x): return x / 2\n").write(f"""
        import model, os, shutil, {library}
        def test_it():
            path, size = {str(folder / "result")!r}, os.path.getsize(model.__file__)
            {WRITES[library]}
            shutil.copy(path, {str(folder / "mine")!r})
            del size
            model.half(3.0)
    """)
    project.commit().file("model.py", "def half(x): return x / 2  # longer\n")
    run = project.run("--golden-review=main", fresh=True).expect(" same bits\n", passed=1)
    assert run.code == 0 and "can't run" not in run
    assert (folder / "result").read_bytes() == (folder / "mine").read_bytes()
