FROM python:3.14-slim

ARG EXTRAS=cpu,serve
COPY . /source
RUN pip install --no-cache-dir "/source[$EXTRAS]"

# A numeric user id, so that Kubernetes can verify that it is not root.
USER 65532:65532
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["segserve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["--model", "/models/model.onnx"]
