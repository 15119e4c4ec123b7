"""The program that runs a node.

`supervisor` and, on node 0, `head` decide: they are state machines that touch nothing, and are told the time. `runner`
feeds them events and carries out their actions, through `link` and `ranks`.
"""
