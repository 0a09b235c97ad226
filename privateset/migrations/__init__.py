"""All that knows of files from earlier versions. Each is turned into today's form before anything else sees it."""
