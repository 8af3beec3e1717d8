version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # The services are called Backend and Manager.
    - SERVICE_SUFFIX
    # The folder is the Python package that the stubs land in.
    - PACKAGE_DIRECTORY_MATCH
    # Both services share their inference messages.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
