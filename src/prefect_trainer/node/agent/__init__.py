"""The program that runs a node.

`supervisor`, `head` and `ledger` decide: they are state machines that touch nothing, and are told the time. `runner`
feeds them events and carries out their actions, through `link`, `ranks` and `committer`.
"""
