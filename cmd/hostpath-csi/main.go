// Command hostpath-csi turns a node's own disks into CSI volumes.
package main

import (
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/cli"
)

func main() { os.Exit(cli.Main()) }
