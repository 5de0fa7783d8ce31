package cli

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// acceptDaysAndWeeks has every duration flag of a command and its subcommands read its text as parameters do.
func acceptDaysAndWeeks(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if f.Value.Type() == "duration" {
			f.Value = durationFlag{f.Value}
		}
	})
	for _, sub := range cmd.Commands() {
		acceptDaysAndWeeks(sub)
	}
}

// durationFlag wraps pflag's own duration, which knows no unit above the hour.
type durationFlag struct{ pflag.Value }

func (d durationFlag) Set(text string) error {
	duration, err := volume.ParseDuration(text)
	if err != nil {
		return err
	}
	return d.Value.Set(duration.String())
}
