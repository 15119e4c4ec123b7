# The images of the container tests and of `make demo BACKEND=docker`.
FROM docker.io/library/python:3.11-slim AS python

FROM python AS torch
RUN pip install --no-cache-dir numpy \
 && pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
