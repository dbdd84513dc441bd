"""Tools for working in one folder.

`workspace.py` has the public class, and `files.py` the tools that read and change files, with
`text.py`. A search and a shell command each run in a process of their own, which `processes.py`
starts from the script `search.py` or `supervisor.py`.
"""
