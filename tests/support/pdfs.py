"""Small PDFs, and documents as each dialect's parts."""

import base64
import io

import pypdf
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def _named(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(f"/{value}") if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def written(*pages, **encryption):
    """Each page is its text, or its drawing commands as bytes."""
    writer = pypdf.PdfWriter()
    font = _named(Type="Font", Subtype="Type1", BaseFont="Helvetica")
    for given in pages:
        page = writer.add_blank_page(300, 300)
        page[NameObject("/Resources")] = _named(Font=_named(F=font))
        stream = StreamObject()
        is_text = isinstance(given, str)
        stream.set_data(f"BT /F 9 Tf 9 99 Td ({given}) Tj ET".encode() if is_text else given)
        page.replace_contents(stream.flate_encode())
    if encryption:
        writer.encrypt(**encryption)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def _url(data):
    return f"data:application/pdf;base64,{base64.b64encode(data).decode()}"


def chat_part(data, name="a.pdf"):
    return {"type": "file", "file": {"filename": name, "file_data": _url(data)}}


def responses_part(data, name="a.pdf"):
    return {"type": "input_file", "filename": name, "file_data": _url(data)}


def anthropic_part(data, name="a.pdf"):
    source = {"type": "base64", "media_type": "application/pdf"}
    source["data"] = base64.b64encode(data).decode()
    return {"type": "document", "title": name, "source": source}
