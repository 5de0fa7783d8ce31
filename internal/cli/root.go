// Package cli holds the commands of hostpath-csi.
package cli

import "github.com/spf13/cobra"

// Main runs the command line and returns its exit code.
func Main() int {
	root := &cobra.Command{Use: "hostpath-csi", Short: "Local volumes for Nomad and Kubernetes", SilenceUsage: true}
	if root.Execute() != nil {
		return 1
	}
	return 0
}
