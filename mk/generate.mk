PROTOC_GEN_GO      := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
PROTOC_GEN_GO_GRPC := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2

# protoc runs a plugin as one file without arguments, hence the wrappers around `go run`.
.PHONY: generate
generate: ## Regenerate the Go code of every .proto file
	@command -v protoc >/dev/null || scripts/need.sh apt protobuf-compiler
	@mkdir -p .cache/protoc
	@printf '#!/bin/sh\nexec go run %s\n' $(PROTOC_GEN_GO) >.cache/protoc/go
	@printf '#!/bin/sh\nexec go run %s\n' $(PROTOC_GEN_GO_GRPC) >.cache/protoc/go-grpc
	@chmod +x .cache/protoc/go .cache/protoc/go-grpc
	git ls-files -z --cached --others --exclude-standard '*.proto' | xargs -0 -n1 protoc \
		--plugin=protoc-gen-go=.cache/protoc/go --go_out=paths=source_relative:. \
		--plugin=protoc-gen-go-grpc=.cache/protoc/go-grpc --go-grpc_out=paths=source_relative:.
