"""ultralytics behind FastAPI and uvicorn, with segserve's records: `SCRIPT MODEL PORT`."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from ultralytics_worker import load_model, serialize_instances

model_path, port = sys.argv[1:]
app = FastAPI()
model = load_model(model_path, openvino_precision="f32")
executor = ThreadPoolExecutor(max_workers=1)  # The model is not thread-safe.


def segment_image(body: bytes) -> JSONResponse:
    image = cv2.imdecode(np.frombuffer(body, np.uint8), cv2.IMREAD_COLOR)
    [result] = model.predict(image, retina_masks=True, device="cpu", verbose=False)
    height, width = result.orig_shape
    instances = serialize_instances(result)
    return JSONResponse({"width": width, "height": height, "instances": instances})


@app.post("/segment")
async def handle_request(request: Request) -> JSONResponse:
    body = await request.body()
    return await asyncio.get_running_loop().run_in_executor(executor, segment_image, body)


uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error")
