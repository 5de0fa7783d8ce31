package archive

import (
	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/command"
)

// ExportHelp describes the FILE of an export.
const ExportHelp = `FILE appears only when it is whole, readable by its owner alone. It is compressed if its name ends in .gz,
.tgz, .zst, .xz or .bz2. Without FILE, or with -, the archive goes to standard output, which may not be a
terminal; then check the exit code.`

// ExportFlags are what the export of a volume and of a snapshot have in common.
type ExportFlags struct {
	OutFile
	compress string
}

func (f *ExportFlags) Bind(cmd *cobra.Command) {
	f.OutFile.Bind(cmd)
	cmd.Flags().StringVar(&f.compress, "compress", "", "the `METHOD`: gzip, zstd, xz, bzip2 or none (default: as FILE's name says)")
	command.BindNode(cmd, command.LookOnNode)
}

// Choose takes the file from the arguments, and picks the compression.
func (f *ExportFlags) Choose(args []string) (err error) {
	f.Path = FileArgument(args)
	f.compressor, err = compressorFor(f.compress, f.Path)
	return err
}

// FileArgument is the optional FILE after a command's first argument.
func FileArgument(args []string) string {
	if len(args) > 1 {
		return args[1]
	}
	return StandardStream
}
