// Package homespb is the protocol between a volume's homes. `make generate` writes its code from homes.proto.
package homespb
