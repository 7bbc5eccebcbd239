"""Writes the commands' signatures and the API reference from the settings' one declaration.

After a change to a setting, to a policy's option or to a docstring, install the package and run
`python -m dryserve._generate` in the repository's root. With `--check` it only compares.
"""
