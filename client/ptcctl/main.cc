#include "client/ptcctl/commands.h"

int main(int argc, char** argv) {
  ptc::ctl::CommandLine line;
  ptc::ctl::AddNodeCommand(line);
  ptc::ctl::AddJobCommand(line);
  ptc::ctl::AddDatasetCommand(line);
  ptc::ctl::AddRunCommand(line);
  ptc::ctl::AddRescaleCommand(line);
  ptc::ctl::AddPlanCommand(line);
  ptc::ctl::AddCheckpointCommands(line);
  ptc::ctl::AddInspectionCommands(line);
  ptc::ctl::AddCompletionCommand(line);
  return line.Run(argc, argv);
}
