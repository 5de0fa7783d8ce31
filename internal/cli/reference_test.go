package cli

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hostpath-csi/hostpath-csi/internal/server"
)

const referenceFile = "../../docs/cli.md"

var update = flag.Bool("update", false, "rewrite "+referenceFile)

func TestReferenceIsGeneratedFromTheCode(t *testing.T) {
	// The page gives root's defaults, whoever generates it.
	want := strings.NewReplacer(
		server.DefaultEndpoint(), "unix:///run/hostpath-csi/csi.sock",
		server.DefaultDataDir(), "/var/lib/hostpath-csi",
		server.DefaultPluginDir(), "/etc/hostpath-csi/plugins",
	).Replace(reference(rootCommand()))
	if *update {
		if err := os.WriteFile(referenceFile, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := os.ReadFile(referenceFile); err != nil || string(got) != want {
		t.Errorf("docs/cli.md is not what the code says: run `make docs` (%v)", err)
	}
}

func TestExamplesAreValidCommands(t *testing.T) {
	for _, cmd := range leaves(rootCommand()) {
		if cmd.Example == "" {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		for line := range strings.Lines(cmd.Example) {
			_, line, _ = strings.Cut(line, "hostpath-csi ")
			if end := strings.IndexAny(line, "|&><#)\\"); end >= 0 {
				line = line[:end]
			}
			example, args, err := rootCommand().Find(strings.Fields(line))
			if err == nil {
				err = example.ParseFlags(args)
			}
			if err == nil {
				err = example.ValidateArgs(example.Flags().Args())
			}
			if err != nil {
				t.Errorf("example %q: %v", line, err)
			}
		}
	}
}

func leaves(cmd *cobra.Command) (all []*cobra.Command) {
	if !cmd.HasSubCommands() && !cmd.Hidden {
		return []*cobra.Command{cmd}
	}
	for _, sub := range cmd.Commands() {
		all = append(all, leaves(sub)...)
	}
	return all
}

func reference(root *cobra.Command) string {
	var page strings.Builder
	put := func(format string, args ...any) { fmt.Fprintf(&page, format, args...) }
	title := func(cmd *cobra.Command) string { return strings.TrimPrefix(cmd.CommandPath(), root.Name()+" ") }
	put("<!-- Generated from the code by `make docs`. -->\n# The command line\n\n%s\n\n| Command | Does |\n|---|---|\n", prose(root.Long))
	for _, cmd := range leaves(root) {
		put("| [`%s`](#%s) | %s |\n", title(cmd), strings.ReplaceAll(title(cmd), " ", "-"), cmd.Short)
	}
	for _, cmd := range leaves(root) {
		about := cmd.Long
		if about == "" {
			about = cmd.Short + "."
		}
		put("\n## %s\n\n`%s`\n\n%s\n\n```sh\n%s\n```\n", title(cmd), cmd.UseLine(), prose(about),
			strings.TrimSpace(strings.ReplaceAll(cmd.Example, "\n  ", "\n")))
		if cmd.HasAvailableFlags() {
			put("\n| Flag | Meaning |\n|---|---|\n")
		}
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			argument, usage := pflag.UnquoteUsage(f)
			if !f.Hidden {
				put("| `%s` | %s%s |\n", strings.TrimSpace("--"+f.Name+" "+argument), strings.ReplaceAll(prose(usage), "|", `\|`), defaultOf(f))
			}
		})
	}
	return page.String()
}

func defaultOf(f *pflag.Flag) string {
	switch f.DefValue {
	case "", "0", "false", "[]":
		return ""
	case "the host's name":
		return " (default: " + f.DefValue + ")"
	default:
		return " (default `" + f.DefValue + "`)"
	}
}

// prose makes help text safe for Markdown. A paragraph with indented lines keeps its layout.
func prose(text string) string {
	paragraphs := strings.Split(text, "\n\n")
	for i, paragraph := range paragraphs {
		if strings.Contains(paragraph, "\n  ") {
			paragraphs[i] = "```\n" + paragraph + "\n```"
		} else {
			paragraphs[i] = strings.ReplaceAll(paragraph, "<", `\<`)
		}
	}
	return strings.Join(paragraphs, "\n\n")
}
