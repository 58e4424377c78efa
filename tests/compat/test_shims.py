from tests import processes


def test_without_pkg_resources_its_users_still_find_files_and_compare_versions():
    code = """
        import os
        from mtflms.compat import shims
        shims.is_missing = lambda name: True
        shims.pkg_resources()
        from pkg_resources import parse_version, resource_filename
        path = resource_filename("mtflms", "py.typed")
        answer([parse_version("2.15.1") > parse_version("2.9"), os.path.isfile(path)])
    """
    assert processes.run_python(code).answer == [True, True]
