"""Drawn shapes, as files and as each dialect's parts."""

import base64
import io

from PIL import Image, ImageDraw


def drawn(colour, shape="ellipse", size=(512, 512)):
    image = Image.new("RGB", size, "white")
    width, height = size
    getattr(ImageDraw.Draw(image), shape)(
        [width // 5, height // 5, 4 * width // 5, 4 * height // 5], colour
    )
    return image


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_part(data):
    return {"type": "image_url", "image_url": {"url": url(data)}}


def anthropic_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def text_part(text):
    return {"type": "text", "text": text}
