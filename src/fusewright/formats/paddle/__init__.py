"""Reading Paddle's inference models: `.pdmodel` or PIR `.json`, with `.pdiparams`.

`legacy` and `pir` parse the two formats into one `Program`, in which ops have PIR's names. The
`reader` walks that with the table in `converters`.
"""
