"""Prints a number of lines, is quiet for some seconds, and says what its parent, the supervisor, has used."""

import os
import sys
import time


def parent_file(name):
    if not os.getppid():  # no launcher
        return ""
    with open(f"/proc/{os.getppid()}/{name}") as file:
        return file.read()


def parent_cpu():
    return sum(map(int, parent_file("stat").rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


lines, quiet = int(sys.argv[1]), float(sys.argv[2])
print(f"rank={os.environ['RANK']};")
for number in range(lines):
    sys.stdout.write(f"line {number} of a job that has a great deal to say\n")
before = parent_cpu()
time.sleep(quiet)
peak = "".join(parent_file("status").partition("VmHWM:")[2].split()[:1]) or 0
print(f"supervisor_mib={int(peak) / 1024}; supervisor_cpu={parent_cpu() - before};")
