package cli

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const twinPrefix = "HOSTPATH_CSI_"

// twinOf returns the environment variable that stands for a flag.
func twinOf(flag string) string {
	return twinPrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// applyEnvironment gives each flag that was not set the value of its twin, and refuses a twin that is misspelt.
func applyEnvironment(cmd *cobra.Command, _ []string) error {
	errs := unknownVariables(os.Environ())
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		twin := twinOf(f.Name)
		values := []string{os.Getenv(twin)}
		if f.Changed || values[0] == "" {
			return
		}
		if trailingComment.MatchString(values[0]) {
			errs = append(errs, fmt.Errorf("$%s has a # after a space, and would take that comment for a part of its value: put the comment on a line of its own", twin))
			return
		}
		if f.Value.Type() == repeatable {
			values = strings.FieldsFunc(values[0], func(r rune) bool { return r == ',' })
		}
		for _, value := range values {
			if err := cmd.Flags().Set(f.Name, strings.TrimSpace(value)); err != nil {
				errs = append(errs, fmt.Errorf("$%s: %w", twin, err))
			}
		}
	})
	return errors.Join(errs...)
}

// trailingComment matches what a shell would drop from a line, but systemd's and Docker's environment files keep.
var trailingComment = regexp.MustCompile(`\s#`)

// otherVariables have the twins' prefix, but are no settings of serve: the twin of --json, those of the operator's
// script, and those of the tests.
var otherVariables = []string{"JSON", "BINARY", "OPERATOR", "FAULTS", "SANDBOX", "VM"}

// serviceLink matches the NAME=VALUE entries that Kubernetes gives a pod for each Service of its namespace. Those of
// a Service named hostpath-csi or hostpath-csi-metrics have the twins' prefix.
var serviceLink = regexp.MustCompile(`^\w+_(SERVICE_HOST=|SERVICE_PORT\w*=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)`)

// unknownVariables returns an error for each variable that looks like a setting, but that nothing reads.
func unknownVariables(environment []string) (errs []error) {
	var twins []string
	serveCommand().Flags().VisitAll(func(f *pflag.Flag) { twins = append(twins, twinOf(f.Name)) })
	for _, entry := range environment {
		name, value, _ := strings.Cut(entry, "=")
		tidied := strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		switch {
		case value == "" || !strings.HasPrefix(tidied, twinPrefix) || serviceLink.MatchString(entry):
		case slices.Contains(twins, name) || slices.Contains(otherVariables, strings.TrimPrefix(name, twinPrefix)):
		default:
			errs = append(errs, fmt.Errorf("$%s is not a setting: %s", name, suggestTwin(tidied, twins)))
		}
	}
	return errs
}

func suggestTwin(name string, twins []string) string {
	near := slices.DeleteFunc(slices.Clone(twins), func(twin string) bool { return !strings.HasPrefix(twin, name) && !strings.HasPrefix(name, twin) })
	if len(near) > 0 {
		return "did you mean $" + strings.Join(near, " or $") + "?"
	}
	return "remove it, or name it after a flag of `hostpath-csi serve --help`"
}
