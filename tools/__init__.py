"""Tools for work on the kernels, run from the root of a checkout. Each command takes --help.

python -m tools.source        a call's CUDA source
python -m tools.instructions  counts of the CUDA kernels' machine code
python -m tools.workload      something to profile
python -m tools.tuning        a sweep over the CUDA launch settings
python -m tools.gpu_check     everything that needs a GPU, with a report
python -m tools.plot          the plot of docs/performance.md

`tools.website` is no command, but the extension with which Sphinx builds the site.
"""
