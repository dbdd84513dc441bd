"""PDFs and text files, on their way into a session and out to a model.

`reading` checks each document as it arrives, and has `pdf_reading` run `pdf_script` on a PDF.
`text_hooks` shows documents to hooks that deal only in text. `fitting` keeps a request within its
model's limits on PDFs.
"""
