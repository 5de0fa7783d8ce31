package cli

import (
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/page"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/page/loopback"
)

func uiCommand() *cobra.Command {
	cmd := loopback.Command()
	tunnelled := cmd.Flags().Bool(loopback.TunnelFlag, false, "speak HTTP/2 on the standard input and output")
	_ = cmd.Flags().MarkHidden(loopback.TunnelFlag)
	return command.WithDriver(cmd, func(cmd *cobra.Command, c *client.Client, _ []string) error {
		endpoint, _ := cmd.Flags().GetString("endpoint")
		handler := page.New(c, func(message string) string { return command.Advise(cmd.Context(), message) }, func(args []string, output io.Writer) bool {
			root := rootCommand()
			root.SetOut(output)
			root.SetErr(output)
			succeeded := execute(cmd.Context(), root, slices.Insert(slices.Clone(args), 2, "--endpoint="+endpoint)) == 0
			if succeeded && *tunnelled && args[1] == "promote" {
				cmd.PrintErrln(loopback.Promoted + args[len(args)-2])
			}
			return succeeded
		})
		switch {
		case *tunnelled:
			server := loopback.NewServer(handler)
			server.Protocols = loopback.TunnelProtocols()
			defer func() { _ = server.Close() }()
			return serveOnStreams(server.Serve, cmd.InOrStdin(), cmd.OutOrStdout())
		case command.IsRemote(cmd.Context()):
			return exit.Errorf(exit.Invalid, "this tool is too old to show the page: use the one of the driver's release")
		}
		return loopback.Serve(cmd, handler)
	})
}
