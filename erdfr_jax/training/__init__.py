"""Pure steps and the stages that repeat them. Nothing here knows of files, flags or logs."""
