"""The code behind report.py.

Planning: options, cores, experiments. Measuring: runner drives targets, perf, kernel and nic on a testbed,
whose machines each run agent. Presenting: results, summary, plots, page, markdown.
"""
