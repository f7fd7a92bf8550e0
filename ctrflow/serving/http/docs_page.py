"""The /docs page: the OpenAPI document as plain HTML, which loads nothing from the network."""

import json
from html import escape
from typing import Any

from ctrflow.serving.http.openapi import ERRORS, LIMITS
from ctrflow.serving.runtime.loaded_models import ServedModel


def docs_page(document: dict[str, Any], model: ServedModel) -> str:
    """Render the columns, routes and errors of `document`, which `openapi_document` made."""
    title, row = escape(document["info"]["title"]), document["components"]["schemas"]["Row"]
    outputs = ", ".join(f"<code>{escape(name)}</code>" for name in model.outputs)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        "<style>body{font:16px/1.5 system-ui;max-width:52rem;margin:2rem auto;padding:0 1rem}"
        "pre{white-space:pre-wrap;background:#f3f3f3;padding:.7rem}td{padding-right:2rem}</style>",
        f"<h1>{title}</h1><p>Version {escape(model.version)}. Its outputs are probabilities: {outputs}. "
        f'{LIMITS} This page shows <a href="openapi.json">openapi.json</a>.</p>',
        "<h2>Columns</h2><table>",
    ]
    for name, cell in row["properties"].items():
        need = "" if name in row["required"] else ", optional"
        parts.append(f"<tr><td><code>{escape(name)}</code></td><td>{cell['description']}{need}</td></tr>")
    parts.append("</table><h2>Routes</h2>")
    for path, item in document["paths"].items():
        operation = item[method := "post" if "post" in item else "get"]
        parts.append(
            f"<h3><code>{method.upper()} {escape(path)}</code></h3><p>{escape(operation['summary'])}.</p>"
        )
        if method == "post" and "parameters" not in item:
            example = operation["requestBody"]["content"]["application/json"]["example"]
            parts.append(f"<pre>{escape(json.dumps(example, ensure_ascii=False))}</pre>")
    parts.append("<h2>Errors</h2><table>")
    parts += [f"<tr><td>{status}</td><td>{text}.</td></tr>" for status, text in ERRORS.items()]
    return "\n".join([*parts, "</table></html>"])
